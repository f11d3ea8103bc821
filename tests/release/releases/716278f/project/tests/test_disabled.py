from kernlane import register_cuda_ci

register_cuda_ci(est_time=1, disabled="switched off")
raise AssertionError("a disabled file is never imported")
