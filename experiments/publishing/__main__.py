"""Keeps finished studies, and regenerates the docs' tables from what is kept.

./launch.sh NAME --workdir=runs/NAME
python -m experiments.publishing runs/NAME...
"""

import sys
from pathlib import Path

from experiments.publishing import tables
from experiments.publishing.keeping import keep

for argument in sys.argv[1:]:
    keep(Path(argument))
for page in tables.PAGES:
    page.write_text(tables.refreshed(page.read_text()))
