"""What attention needs round PyTorch's own kernel: rotary position embeddings."""
