import sys

from distkge.cli import main

sys.exit(main())
