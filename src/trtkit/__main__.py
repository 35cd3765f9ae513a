from trtkit.cli import main

# TensorRT-LLM's MPI workers import the main module again.
if __name__ == "__main__":
    main()
