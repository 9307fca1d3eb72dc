// NVML is absent, also on a machine that has a real GPU. So torch asks the runtime for the devices, and a run on the
// null device logs no utilisation.
extern "C" {

constexpr int DRIVER_NOT_LOADED = 9;

int nvmlInit() { return DRIVER_NOT_LOADED; }
int nvmlInit_v2() { return DRIVER_NOT_LOADED; }
int nvmlInitWithFlags(unsigned) { return DRIVER_NOT_LOADED; }

}  // extern "C"
