"""Compiled kernels for any elementwise `forward` method, through Dynamo and Inductor."""
