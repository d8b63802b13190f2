// What a generated program gives to runtime.cpp.
#pragma once

#include "team.h"

namespace abele {

using Function = void (*)(const Team& team, char* const* addresses);

extern const Function kFunctions[];
extern const char kDigest[];

}  // namespace abele
