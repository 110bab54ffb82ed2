import sys

from amr_trt.cli.main import main

sys.exit(main())
