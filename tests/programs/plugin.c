/* Something for dlopen_client to load. */
const int plugin_version = 1;
