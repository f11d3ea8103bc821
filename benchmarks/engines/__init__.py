"""Our modules for vLLM and SGLang, beside the Triton kernels that they replace."""
