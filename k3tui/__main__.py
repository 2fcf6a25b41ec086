import sys

from k3tui.cli import main

sys.exit(main())
