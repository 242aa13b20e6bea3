// Just enough of macOS's system headers for a compiler to read Apple's metal-cpp on another system.
#pragma once

#include <sys/types.h>

#include <cmath>
#include <cstddef>
#include <cstdint>

struct objc_object {};
using id = objc_object*;
using Class = struct objc_class*;
using SEL = struct objc_selector*;
using Protocol = objc_object;
using CFTimeInterval = double;
using CGColorSpaceRef = struct CGColorSpace*;
using IOSurfaceRef = struct IOSurface*;
using dispatch_queue_t = struct dispatch_queue*;
using dispatch_data_t = struct dispatch_data*;
using kern_return_t = int;
using task_id_token_t = unsigned;

extern "C" {
void dispatch_sync_f(dispatch_queue_t queue, void* context, void (*work)(void*));
void objc_msgSend();
void objc_msgSend_fpret();
void objc_msgSend_stret();
Class objc_lookUpClass(const char* name);
SEL sel_registerName(const char* name);
const void* __CFStringMakeConstantString(const char* text);  // NOLINT(bugprone-reserved-identifier)
}
