"""What every package needs: errors, thresholds, files, memory, threads, and the arithmetic of quantization."""
