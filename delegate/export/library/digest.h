// A digest that tells one model from another. digest.py computes the same.
//
// It is for mistakes, such as a retrained model beside an old library, and not against forgery.
#pragma once

#include "system.h"

typedef uint64_t Digest;

void digest_number(Digest* digest, int64_t number);
void digest_bytes(Digest* digest, const void* bytes, size_t nbytes);
