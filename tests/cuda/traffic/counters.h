// Gathers the accesses of lanes into instructions of warps, and counts what those would cost.
// Kernels built with -fsanitize=thread call the __tsan functions here instead of a library's.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <unordered_map>
#include <vector>

namespace {

typedef unsigned long Address;
const int LANES = 32, BANKS = 32, WORD = 4, SECTOR = 32, WIDEST = 16;

struct Counts {  // as in __init__.py
  long wavefronts, conflicts, bytes, sectors, instruction_bytes, instruction_sectors;
};
struct Instruction {
  bool is_shared;
  int bytes, warp;
  long barriers, mmas;       // that came before it
  Address addresses[LANES];  // 0 for a lane that takes no part
};

// A call or a step of a loop. Its path identifies it and all those around it.
struct Frame { Address path, last_site, repeats; };

alignas(128) char shared[256 << 10];
Address image, image_bytes;

Frame frames[256], *frame = frames;
unsigned thread;
long barriers, mmas;                                    // of the thread, so far
std::unordered_map<Address, size_t> instruction_at;     // of the warp, by path
std::vector<Instruction> instructions;                  // of the block
long warp_mmas[1024 / LANES], barriers_before_last_mma = -1;
Counts main_loop, rest;                                 // of the launch
long blocks, all_mmas;

Address mix(Address path, Address turn) {
  path = (path ^ turn) * 0x9e3779b97f4a7c15;
  return path ^ path >> 29;
}

void enter(void *caller) {
  const Address site = (Address)caller;
  frame->repeats = site == frame->last_site ? frame->repeats + 1 : 0;
  frame->last_site = site;
  frame[1] = {mix(mix(frame->path, site), frame->repeats)};
  ++frame;
}

__attribute__((noinline)) void record(Address address, long bytes, bool is_shared, Address path) {
  for (;; path = mix(path, 1)) {  // a lane that comes again, as for a second piece, starts another
    const auto [found, is_new] = instruction_at.try_emplace(path, instructions.size());
    if (is_new)
      instructions.push_back({is_shared, int(bytes), int(thread / LANES), barriers, mmas});
    Address &own = instructions[found->second].addresses[thread % LANES];
    if (!own) return void(own = address);
  }
}

inline void access(const void *start, long bytes, bool is_read, void *site) {
  const Address address = (Address)start;
  const bool is_shared = address - (Address)shared < sizeof shared;
  if (!is_shared && !(is_read && address - image < image_bytes)) return;
  record(address, bytes, is_shared, mix(mix(frame->path, (Address)site), is_shared + 2 * is_read));
}

// The prelude aligns only a vector whose length is a power of two. Any other moves word by word.
inline void access_vector(const void *start, long bytes, bool is_read, void *site) {
  const long piece = bytes & (bytes - 1) ? WORD : bytes < WIDEST ? bytes : WIDEST;
  for (long i = 0; i < bytes; i += piece) access((const char *)start + i, piece, is_read, site);
}

// A wavefront serves lanes that ask for 128 bytes in all, and gives one word from each bank.
void count_wavefronts(const Instruction &instruction, Counts &counts) {
  const int words = (instruction.bytes + WORD - 1) / WORD, together = LANES / words;
  for (int first = 0; first < LANES; first += together) {
    Address asked[BANKS][LANES];
    int depths[BANKS] = {}, deepest = 0;
    for (int lane = first; lane < first + together; ++lane)
      for (int i = 0; i < words && instruction.addresses[lane]; ++i) {
        const Address word = instruction.addresses[lane] / WORD + i;
        int &depth = depths[word % BANKS], place = 0;
        while (place < depth && asked[word % BANKS][place] != word) ++place;
        if (place == depth) asked[word % BANKS][depth++] = word;
        if (depth > deepest) deepest = depth;
      }
    if (deepest) counts.wavefronts += deepest, counts.conflicts += deepest - 1;
  }
}

struct Sectors {
  std::unordered_map<Address, unsigned> used;  // a bit for each byte

  void add(const Instruction &instruction) {
    for (Address address : instruction.addresses)
      if (address) used[address / SECTOR] |= ((1u << instruction.bytes) - 1) << address % SECTOR;
  }

  void count(long &bytes, long &sectors) const {
    for (const auto &sector : used) bytes += __builtin_popcount(sector.second), ++sectors;
  }
};

bool is_in_main_loop(const Instruction &instruction) {
  if (barriers_before_last_mma < 0) return instruction.barriers < barriers;
  return instruction.barriers < barriers_before_last_mma ||
         instruction.mmas < warp_mmas[instruction.warp];
}

}  // namespace

#define SITE __builtin_return_address(0)

extern "C" {

char *shared_memory() { return shared; }

char *open_image(long bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // few pages are ever touched
  image = (Address)mmap(0, image_bytes = bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return (char *)image;
}

void begin_thread(unsigned number) {
  thread = number, barriers = mmas = 0, *frame = {};
  if (thread % LANES == 0) instruction_at.clear();
}

void __syncthreads() { ++barriers; }

void count_mma() {
  warp_mmas[thread / LANES] = ++mmas;
  if (barriers > barriers_before_last_mma) barriers_before_last_mma = barriers;
}

void end_block() {
  Sectors in_main_loop, in_rest;
  for (const Instruction &instruction : instructions) {
    const bool is_main = is_in_main_loop(instruction);
    Counts &counts = is_main ? main_loop : rest;
    if (instruction.is_shared) {
      count_wavefronts(instruction, counts);
      continue;
    }
    Sectors alone;
    alone.add(instruction), (is_main ? in_main_loop : in_rest).add(instruction);
    alone.count(counts.instruction_bytes, counts.instruction_sectors);
  }
  in_main_loop.count(main_loop.bytes, main_loop.sectors), in_rest.count(rest.bytes, rest.sectors);
  for (long &count : warp_mmas) all_mmas += count, count = 0;
  instructions.clear(), barriers_before_last_mma = -1, ++blocks;
}

void print_counts() {
  printf("%ld %ld", blocks, all_mmas);
  for (const Counts &c : {main_loop, rest})
    printf(" %ld %ld %ld %ld %ld %ld", c.wavefronts, c.conflicts, c.bytes, c.sectors,
           c.instruction_bytes, c.instruction_sectors);
  puts(""), fflush(stdout);
  main_loop = rest = {}, blocks = all_mmas = 0;
}

void enter_step() { enter(SITE); }
void leave_step() { --frame; }
void count_read(const void *address, long bytes) { access(address, bytes, true, SITE); }
void count_write(const void *address, long bytes) { access(address, bytes, false, SITE); }

void __tsan_init() {}
void __tsan_func_entry(void *caller) { enter(caller); }
void __tsan_func_exit() { --frame; }

// Of a scalar that is read and then written, clang reports only the write.
#define HOOKS(bytes) \
  void __tsan_read##bytes(void *address) { access(address, bytes, true, SITE); } \
  void __tsan_write##bytes(void *address) { access(address, bytes, false, SITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

// g++ reports the vectors that fit none of those with the first two, and clang all with the third.
void __tsan_read_range(void *address, long bytes) { access_vector(address, bytes, true, SITE); }
void __tsan_write_range(void *address, long bytes) { access_vector(address, bytes, false, SITE); }
void *__tsan_memcpy(void *to, const void *from, size_t bytes) {
  access_vector(from, bytes, true, SITE), access_vector(to, bytes, false, SITE);
  return memmove(to, from, bytes);
}
void *__tsan_memset(void *to, int byte, size_t bytes) { return memset(to, byte, bytes); }

}  // extern "C"
