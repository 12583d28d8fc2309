from benchmarks.trained.run import main

if __name__ == "__main__":
    main()
