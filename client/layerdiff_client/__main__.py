import sys

from layerdiff_cli import main

sys.exit(main())
