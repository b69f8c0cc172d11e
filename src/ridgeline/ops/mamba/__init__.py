"""The Mamba family: the selective scan and its causal convolution."""
