#pragma once

#include "roundel/config.h"
#include "roundel/dtype.h"
#include "roundel/errors.h"
#include "roundel/group.h"
#include "roundel/interpreter.h"
#include "roundel/request.h"
#include "roundel/runtime.h"
#include "roundel/tensor.h"
