/* OpenXLA's CPU plugin, with the two changes that TorchTPU needs to take it for libtpu. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

#define MOST_OUTPUTS 65536

static PJRT_Api cpu, ours;
static const char *kinds[MOST_OUTPUTS];
static size_t kind_sizes[MOST_OUTPUTS];

/* The CPU plugin does not say in which memory a program's outputs lie. All are in the device's. */
static PJRT_Error *OutputMemoryKinds(PJRT_Executable_OutputMemoryKinds_Args *args) {
  PJRT_Executable_NumOutputs_Args outputs = {
      .struct_size = PJRT_Executable_NumOutputs_Args_STRUCT_SIZE,
      .executable = args->executable,
  };
  PJRT_Error *error = cpu.PJRT_Executable_NumOutputs(&outputs);
  if (outputs.num_outputs > MOST_OUTPUTS) abort();
  args->num_outputs = outputs.num_outputs;
  args->memory_kinds = kinds;
  args->memory_kind_sizes = kind_sizes;
  return error;
}

/* TorchTPU's options are libtpu's. A process has one chip, so ask for one device instead. */
static PJRT_Error *CreateClient(PJRT_Client_Create_Args *args) {
  PJRT_NamedValue devices = {
      .struct_size = PJRT_NamedValue_STRUCT_SIZE,
      .name = "cpu_device_count",
      .name_size = strlen("cpu_device_count"),
      .type = PJRT_NamedValue_kInt64,
      .int64_value = 1,
      .value_size = 1,
  };
  PJRT_Client_Create_Args changed = *args;
  changed.create_options = &devices;
  changed.num_options = 1;
  PJRT_Error *error = cpu.PJRT_Client_Create(&changed);
  args->client = changed.client;
  return error;
}

const PJRT_Api *GetPjrtApi(void) {
  if (ours.struct_size) return &ours;
  void *library = dlopen(CPU_PLUGIN, RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    abort();
  }
  const PJRT_Api *(*get_api)(void) = dlsym(library, "GetPjrtApi");
  ours = cpu = *get_api();
  ours.PJRT_Executable_OutputMemoryKinds = OutputMemoryKinds;
  ours.PJRT_Client_Create = CreateClient;
  for (size_t i = 0; i < MOST_OUTPUTS; i++) {
    kinds[i] = "device";
    kind_sizes[i] = strlen("device");
  }
  return &ours;
}
