/* The symbols of errno values, which only glibc 2.32 and later can tell. */
#pragma once

/* Such as "ENOMEM"; NULL for a number that is no errno value. */
const char *errno_symbol(int error);
