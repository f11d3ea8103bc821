/* As much of the CUDA driver as kernlane asks for, with one H100. FAKE_CONTEXT_ERROR makes it unusable. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "NVIDIA H100 PCIe", size); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xab, 16); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 9 : 0; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)80 << 30; return 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return getenv("FAKE_CONTEXT_ERROR") ? atoi(getenv("FAKE_CONTEXT_ERROR")) : 0;
}
