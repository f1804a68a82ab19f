// Finds the regular expressions of targets/gpu.py and targets/quirks.py in a device's name.
//
// It knows what they use: groups with alternatives, classes, \b, \d, \D, \S and ^; *, ? and {n}
// after one character; and (?i) at the start.
#pragma once

#include "../system.h"

bool is_found(const char* pattern, const char* text);
