// Has the soname librustnet.so in a Python process, and loads the plugin only when NCCL looks up a
// table. If the plugin were loaded earlier, it would read settings that the job has not yet set.
#include <dlfcn.h>
#include <stddef.h>

// This file is installed in PREFIX/lib/pythonX.Y/site-packages/rustnet.
static void *find_table(const char *table_name) {
  void *library = dlopen("$ORIGIN/../../../../lib/rustnet/librustnet.so", RTLD_NOW | RTLD_LOCAL);
  return library ? dlsym(library, table_name) : NULL;
}

// dlsym gives the result of an indirect function's resolver as the symbol's address.
#define FORWARD(table)                                             \
  static void (*find_##table(void))(void) { return find_table(#table); } \
  void table(void) __attribute__((ifunc("find_" #table)));

TABLES
