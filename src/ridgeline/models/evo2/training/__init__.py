"""Fine-tuning, from a FASTA file to a folder that loads as a model."""
