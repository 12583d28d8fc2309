"""`python -m pipeline`, the same as `trt-pipeline`."""

from pipeline.cli import main

if __name__ == "__main__":
    main()
