/* The ConnectX-5. inside.h says how it works. */
#pragma once

#include "card/chassis/chassis.h"

/* Returns 0 or a negative errno. Call chassis_plug() next. */
int cx5_create(const struct chassis_choices *choices, struct chassis **chassis);
