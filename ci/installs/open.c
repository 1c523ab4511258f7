// Opens each name as NCCL does, and prints the one file that they all lead to.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
  void *first_table = NULL;
  for (int index = 1; index < argc; index++) {
    void *library = dlopen(argv[index], RTLD_NOW | RTLD_LOCAL);
    if (!library) return puts(dlerror()), 1;
    void *table = dlsym(library, "ncclNetPlugin_v6");
    if (!table) return printf("%s has no table\n", argv[index]), 1;
    if (first_table && table != first_table) return printf("%s is a second copy\n", argv[index]), 1;
    first_table = table;
  }
  Dl_info symbol_info;
  return !dladdr(first_table, &symbol_info) || puts(symbol_info.dli_fname) < 0;
}
