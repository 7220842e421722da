"""The decoder that serves every model family, and its layers and their sublayers.

`forward` methods are recorded once and replayed, on a GPU as CUDA graphs. So they call nothing but
kernels, on preallocated buffers, and never branch on what those hold. Under tensor parallelism a
sublayer's output is a partial sum, which its layer all-reduces.
"""
