// Orders a pass's rows by the index's choice, with no synchronisation of the device.
#pragma once

#include "backward/sort.h"
#include "binding/call.h"

namespace ditfuse {

// The result lasts as long as the Call.
SortedRows sort_rows(Call& call, const Walk& walk, const RowIndex& index);

}  // namespace ditfuse
