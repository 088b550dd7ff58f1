"""From results to an answer: statistics, tables, figures and the report."""
