// Repeats recorded launches in a program of their own, where the sanitizers can
// run.
//
//     replay RECORDING [FILE LINE]      FILE and LINE name a barrier to leave
//     out
//
// Each tensor gets an allocation of exactly its size, aligned as it was.
// host.py writes the format.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "scheduler.h"

extern "C" const char* emulate(const char*, unsigned, unsigned, unsigned, unsigned, int, const char*,
                               unsigned);

int main(int count, char** words) {
  if (count == 4) emulator::drop_barrier(words[2], atoi(words[3]));
  std::ifstream recording(words[1], std::ios::binary);
  std::string name;
  int launches = 0;
  for (unsigned x, y, threads, shared, size, tensors;
       recording >> name >> x >> y >> threads >> shared >> size >> tensors;) {
    std::vector<char> arguments(size);
    recording.ignore().read(arguments.data(), size);
    std::vector<void*> memories(tensors);
    for (void*& memory : memories) {
      size_t bytes, skew, uses, offset;
      recording >> bytes >> skew >> uses;
      if (posix_memalign(&memory, 16, skew + bytes)) return 1;
      char* data = static_cast<char*>(memory) + skew;
      while (uses-- && recording >> offset) memcpy(&arguments[offset], &data, sizeof data);
      recording.ignore().read(data, bytes);
    }
    if (const char* failure =
            emulate(name.c_str(), x, y, threads, shared, ++launches % 2, arguments.data(), size)) {
      std::cerr << name << ": " << failure << "\n";
      return 1;
    }
    for (void* memory : memories) free(memory);
  }
  std::cout << launches << " launches\n";
}
