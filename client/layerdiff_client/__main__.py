import sys

from layerdiff_client.cli import main

sys.exit(main())
