// Linked into the shared library alone, so a program that links the crate has no constructor.
void rustnet_on_load(void);

__attribute__((constructor)) static void on_load(void) { rustnet_on_load(); }
