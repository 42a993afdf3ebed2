"""``python -m softtarget_ext``: the ``softtarget`` command, in the form that launchers take."""

import sys

from ._command import main

if __name__ == "__main__":
    sys.exit(main())
