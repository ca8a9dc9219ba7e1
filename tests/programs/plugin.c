/* Something for programs to load, which can call them back from its destructor. */
const int plugin_version = 1;
void (*plugin_unloading)(void);

__attribute__((destructor)) static void unload(void)
{
    if (plugin_unloading)
        plugin_unloading();
}
