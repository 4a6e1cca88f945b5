/* OpenXLA's CPU plugin, with the three changes that TorchTPU needs to take it for libtpu. */
#include <dlfcn.h>
#include <stdatomic.h>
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

/* The CPU plugin leaves out the machine code when it serializes a program that it deserialized,
   and TorchTPU does that to fill one cache from another. So keep the bytes that each came from. */
typedef struct Origin {
  const void *program;
  const char *bytes; /* NULL if it was compiled here */
  size_t size;
  struct Origin *older;
} Origin;

static Origin *_Atomic newest;

static void Remember(const void *program, const char *bytes, size_t size) {
  Origin *origin = malloc(sizeof(Origin));
  *origin = (Origin){program, bytes, size, newest};
  while (!atomic_compare_exchange_weak(&newest, &origin->older, origin)) continue;
}

/* Addresses are reused, so the newest entry counts. */
static Origin OriginOf(const void *program) {
  for (Origin *origin = newest; origin; origin = origin->older)
    if (origin->program == program) return *origin;
  return (Origin){0};
}

static PJRT_Error *Compile(PJRT_Client_Compile_Args *args) {
  PJRT_Error *error = cpu.PJRT_Client_Compile(args);
  if (!error) Remember(args->executable, NULL, 0);
  return error;
}

static PJRT_Error *Deserialize(PJRT_Executable_DeserializeAndLoad_Args *args) {
  PJRT_Error *error = cpu.PJRT_Executable_DeserializeAndLoad(args);
  size_t size = args->serialized_executable_size;
  if (!error)
    Remember(args->loaded_executable, memcpy(malloc(size), args->serialized_executable, size), size);
  return error;
}

static PJRT_Error *GetExecutable(PJRT_LoadedExecutable_GetExecutable_Args *args) {
  PJRT_Error *error = cpu.PJRT_LoadedExecutable_GetExecutable(args);
  Origin origin = OriginOf(args->loaded_executable);
  if (!error) Remember(args->executable, origin.bytes, origin.size);
  return error;
}

static void KeepBytes(PJRT_SerializedExecutable *unused) {}

static PJRT_Error *Serialize(PJRT_Executable_Serialize_Args *args) {
  Origin origin = OriginOf(args->executable);
  if (!origin.bytes) return cpu.PJRT_Executable_Serialize(args);
  args->serialized_bytes = origin.bytes;
  args->serialized_bytes_size = origin.size;
  args->serialized_executable = NULL;
  args->serialized_executable_deleter = KeepBytes;
  return NULL;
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
  ours.PJRT_Client_Compile = Compile;
  ours.PJRT_Executable_DeserializeAndLoad = Deserialize;
  ours.PJRT_LoadedExecutable_GetExecutable = GetExecutable;
  ours.PJRT_Executable_Serialize = Serialize;
  for (size_t i = 0; i < MOST_OUTPUTS; i++) {
    kinds[i] = "device";
    kind_sizes[i] = strlen("device");
  }
  return &ours;
}
