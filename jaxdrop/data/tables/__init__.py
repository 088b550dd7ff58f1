"""Reading people's tables: from a file to cells, to columns, to features."""
