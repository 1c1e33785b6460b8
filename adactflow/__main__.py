"""`python -m adactflow`, which is how torchrun starts it."""

from adactflow.cli.main import main

raise SystemExit(main())
