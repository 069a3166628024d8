/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's own header.
 *
 * Every answer comes from a file in $STAND_IN_NVML/<index>/. One that is missing is not supported, and one that holds
 * "error N" fails with that code. A file named "hang" blocks every call, and one named "fail" fails every call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#define TRY(call) do { nvmlReturn_t result = (call); if (result) return result; } while (0)
#define INDEX(device) ((int)(intptr_t)(device) - 1)
#define LIBRARY (-1)
#define FIRST_INSTANCE 100
typedef unsigned long long Number;

static const char *path(int index, const char *name) {
    static __thread char buffer[512];
    if (index == LIBRARY) snprintf(buffer, sizeof buffer, "%s/%s", getenv("STAND_IN_NVML"), name);
    else snprintf(buffer, sizeof buffer, "%s/%d/%s", getenv("STAND_IN_NVML"), index, name);
    return buffer;
}

static int slurp(int index, const char *name, char *out, size_t size) {
    FILE *file = fopen(path(index, name), "r");
    if (!file) return 0;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return 1;
}

static nvmlReturn_t text(int index, const char *name, char *out, size_t size) {
    while (!access(path(index, "hang"), F_OK) || !access(path(LIBRARY, "hang"), F_OK)) usleep(10000);
    if (!access(path(LIBRARY, "crash"), F_OK)) _exit(139);
    if (slurp(index, "fail", out, size)) return atoi(out);
    if (!slurp(index, name, out, size)) return NVML_ERROR_NOT_SUPPORTED;
    return strncmp(out, "error ", 6) ? NVML_SUCCESS : atoi(out + 6);
}

static nvmlReturn_t numbers(int index, const char *name, Number out[4]) {
    char buffer[128];
    TRY(text(index, name, buffer, sizeof buffer));
    sscanf(buffer, "%llu %llu %llu %llu", out, out + 1, out + 2, out + 3);
    return NVML_SUCCESS;
}

#define READ(name) Number n[4] = {0}; TRY(numbers(INDEX(device), name, n))
#define SIMPLE(function, type, name) \
    nvmlReturn_t function(nvmlDevice_t device, type *out) { READ(name); *out = n[0]; return NVML_SUCCESS; }

SIMPLE(nvmlDeviceGetMinorNumber, unsigned, "minor")
SIMPLE(nvmlDeviceGetPowerUsage, unsigned, "milliwatts")
SIMPLE(nvmlDeviceGetPcieReplayCounter, unsigned, "pcie_replays")
SIMPLE(nvmlDeviceGetMaxMigDeviceCount, unsigned, "instances")
SIMPLE(nvmlDeviceGetSupportedEventTypes, Number, "event_types")
SIMPLE(nvmlDeviceGetCurrentClocksEventReasons, Number, "throttle")
SIMPLE(nvmlDeviceGetCurrentClocksThrottleReasons, Number, "old_throttle")
SIMPLE(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "old_pages_pending")

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    Number n[4];
    TRY(numbers(LIBRARY, "count", n));
    *count = n[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    unsigned count;
    return nvmlDeviceGetCount_v2(&count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    nvmlDevice_t device = *out = (nvmlDevice_t)(intptr_t)(index + 1);
    READ("minor");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *out) {
    *out = (nvmlDevice_t)(intptr_t)(FIRST_INSTANCE * (INDEX(device) + 1) + index + 1);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *out, unsigned size) {
    return text(INDEX(device), "uuid", out, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *out, unsigned size) {
    return text(INDEX(device), "name", out, size);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *out) {
    READ("bus");
    *out = (nvmlPciInfo_t){.bus = n[0]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    READ("utilization");
    Number memory[4] = {0};
    TRY(numbers(INDEX(device), "memory_utilization", memory));
    *out = (nvmlUtilization_t){.gpu = n[0], .memory = memory[0]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    READ("memory");
    if (out->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    out->used = n[0], out->total = n[1];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    READ("old_memory");
    out->used = n[0], out->total = n[1];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) {
    READ("celsius");
    out->temperature = n[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *out) {
    READ("old_celsius");
    *out = n[0];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(
    nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, Number *out) {
    READ("ecc");
    *out = counter == NVML_VOLATILE_ECC ? n[type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED] : 999;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(
    nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    READ("rows");
    *corrected = n[0], *uncorrected = n[1], *pending = n[2], *failed = n[3];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *out) {
    READ("nvlinks"); /* Those that exist, those that are up, and each one's errors of each kind. */
    *out = link < n[1];
    return link < n[0] ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetNvLinkErrorCounter(
    nvmlDevice_t device, unsigned link, nvmlNvLinkErrorCounter_t counter, Number *out) {
    READ("nvlinks");
    *out = n[2];
    return access(path(INDEX(device), "nvlink5"), F_OK) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *out) {
    READ("fabric");
    if (out->version != nvmlGpuFabricInfo_v3) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlGpuFabricInfo_v3_t *info = (nvmlGpuFabricInfo_v3_t *)out;
    info->state = n[0], info->status = n[1], info->healthSummary = n[2];
    return NVML_SUCCESS;
}

static nvmlReturn_t field(nvmlDevice_t device, nvmlFieldValue_t *out) {
    if (out->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION) {
        READ("recovery");
        out->valueType = NVML_VALUE_TYPE_UNSIGNED_INT, out->value.uiVal = n[0];
        return NVML_SUCCESS;
    }
    READ("nvlink5"); /* A link, its receive errors and its recoveries. With this file the older counters are gone. */
    out->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    if (out->fieldId == NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS) out->value.ullVal = n[1];
    else if (out->fieldId == NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS) out->value.ullVal = n[2];
    else return NVML_ERROR_NOT_SUPPORTED;
    if (out->scopeId != n[0]) out->value.ullVal = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *out) {
    for (int i = 0; i < count; i++) out[i].nvmlReturn = field(device, out + i);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    READ("mig");
    *current = *pending = n[0];
    return NVML_SUCCESS;
}

/* The file lists pids and their memory. As the driver does, it forgets a process that has gone. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    char buffer[4096], process[64], *rest = buffer;
    unsigned room = *count, pid;
    Number bytes;
    TRY(text(INDEX(device), "processes", buffer, sizeof buffer));
    *count = 0;
    for (int length; sscanf(rest, "%u %llu%n", &pid, &bytes, &length) == 2; rest += length) {
        snprintf(process, sizeof process, "/proc/%u/exe", pid);
        if (access(process, F_OK)) continue;
        if (*count < room) out[*count] = (nvmlProcessInfo_t){.pid = pid, .usedGpuMemory = bytes};
        ++*count;
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = calloc(1, sizeof(nvmlDevice_t));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, Number types, nvmlEventSet_t set) {
    READ("event_types");
    if (types & ~n[0]) return NVML_ERROR_NOT_SUPPORTED;
    *(nvmlDevice_t *)set = device;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned milliseconds) {
    nvmlDevice_t device = *(nvmlDevice_t *)set;
    char code[32];
    for (unsigned waited = 0; waited < milliseconds; waited += 50, usleep(50000)) {
        if (!slurp(INDEX(device), "xid", code, sizeof code)) continue;
        unlink(path(INDEX(device), "xid"));
        *out = (nvmlEventData_t){.device = device, .eventType = nvmlEventTypeXidCriticalError, .eventData = atoi(code)};
        return NVML_SUCCESS;
    }
    return NVML_ERROR_TIMEOUT;
}
