import sys

from volery.cli.main import main

sys.exit(main())
