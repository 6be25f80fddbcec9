import os
import sys

if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]  # as for the `volery` command, it is added only once the user's own code is wanted

from volery.cli.main import main

sys.exit(main())
