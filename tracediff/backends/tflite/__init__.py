"""TFLite: read a .tflite file, feed it, trace it, and replay a float one."""
