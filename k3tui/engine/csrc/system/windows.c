/* system.h on Windows 10 and later. */
#include "system/system.h"

#ifdef _WIN32

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

enum { PAGE = 4096, TICK_NS = 100, SECOND_NS = 1000000000 };

static const int64_t TICKS_BEFORE_1970 = 116444736000000000;

int64_t clock_ns(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    const int64_t now = count.QuadPart, rate = frequency.QuadPart;
    return now / rate * SECOND_NS + now % rate * SECOND_NS / rate;
}

/* Sleep rounds up to the system's tick of 15.6 ms. It is left for versions before 1803, which have
 * no finer timer. */
void sleep_ns(int64_t ns) {
    const LARGE_INTEGER relative = {.QuadPart = -CEIL_DIV(ns, TICK_NS)};
    HANDLE timer =
        CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS);
    if (timer && SetWaitableTimer(timer, &relative, 0, NULL, NULL, FALSE))
        WaitForSingleObject(timer, INFINITE);
    else
        Sleep((DWORD)CEIL_DIV(ns, 1000000));
    if (timer) CloseHandle(timer);
}

/* ---- Memory. Large pages need a privilege that users do not have. ---- */

uint8_t *pages_new(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void pages_free(uint8_t *pages, size_t bytes) {
    (void)bytes;
    if (pages) VirtualFree(pages, 0, MEM_RELEASE);
}

uint8_t *pages_reserve(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_READWRITE);
}

bool pages_commit(uint8_t *pages, size_t bytes) {
    return VirtualAlloc(pages, bytes, MEM_COMMIT, PAGE_READWRITE) != NULL;
}

void pages_trim(uint8_t *pages, size_t keep, size_t bytes) {
    keep = ROUND_UP(keep, PAGE);
    if (keep < bytes) VirtualFree(pages + keep, bytes - keep, MEM_DECOMMIT);
}

/* ---- Threads ---- */

/* Windows boosts a thread that wakes above the others of its priority. This one goes without. */
void thread_defer_to_sleepers(void) { SetThreadPriorityBoost(GetCurrentThread(), TRUE); }

/* The default stack is the program's: Python's is 2 MB or more, committed as it is used. */
bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument) {
    return pthread_create(thread, NULL, body, argument) == 0;
}

#ifdef __aarch64__
bool cpu_has_crc32(void) {
    return IsProcessorFeaturePresent(PF_ARM_V8_CRC32_INSTRUCTIONS_AVAILABLE);
}
#endif

/* ---- Files ---- */

/* A handle cannot change its flags, so a file has one of each kind. Both are overlapped, since the
 * reads through any other handle take turns. */
struct system_file {
    HANDLE unbuffered, buffered;
    int direct; /* atomic: which of them is read */
};

static __thread DWORD last_error; /* which later calls, even to free, would overwrite */

static void fail(DWORD error) {
    last_error = error;
    errno = error == ERROR_INVALID_PARAMETER ? EINVAL : EIO;
}

/* Only an absolute path that starts with \\?\ may be longer than MAX_PATH. The caller frees it. */
static wchar_t *extended_path(const char *path) {
    enum { LONGEST = 32768, LEAD = 8 };
    wchar_t *extended = malloc((LEAD + 2 * LONGEST) * sizeof *extended);
    if (!extended) return NULL;
    wchar_t *full = extended + LEAD, *wide = full + LONGEST;
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, LONGEST) ||
        !GetFullPathNameW(wide, LONGEST, full, NULL)) {
        free(extended);
        return NULL;
    }
    const wchar_t *prefix = L"\\\\?\\";
    if (wcsncmp(full, L"\\\\?\\", 4) == 0 || wcsncmp(full, L"\\\\.\\", 4) == 0) {
        prefix = L"";
    } else if (wcsncmp(full, L"\\\\", 2) == 0) { /* a network share */
        prefix = L"\\\\?\\UNC\\";
        full += 2;
    }
    wmemmove(wcscpy(extended, prefix) + wcslen(prefix), full, wcslen(full) + 1);
    return extended;
}

/* Others may write, rename and delete the file, as they may elsewhere. */
static HANDLE open_shared(const wchar_t *path, DWORD flags) {
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE handle = CreateFileW(path, GENERIC_READ, sharing, NULL, OPEN_EXISTING,
                                FILE_FLAG_OVERLAPPED | flags, NULL);
    return handle == INVALID_HANDLE_VALUE ? NULL : handle;
}

system_file *file_open_direct(const char *path, bool *direct) {
    system_file *file = calloc(1, sizeof *file);
    wchar_t *name = file ? extended_path(path) : NULL;
    if (name && (file->buffered = open_shared(name, FILE_FLAG_RANDOM_ACCESS))) {
        file->unbuffered = open_shared(name, FILE_FLAG_NO_BUFFERING);
        file->direct = *direct = file->unbuffered != NULL;
    } else {
        fail(GetLastError());
        free(file);
        file = NULL;
    }
    free(name);
    return file;
}

void file_close(system_file *file) {
    if (!file) return;
    if (file->unbuffered) CloseHandle(file->unbuffered);
    CloseHandle(file->buffered);
    free(file);
}

/* Each read waits on an event of its own: any read that ends signals the file's handle. */
int64_t file_read(system_file *file, void *buffer, size_t bytes, int64_t offset) {
    HANDLE handle = ATOMIC_GET(&file->direct) ? file->unbuffered : file->buffered;
    OVERLAPPED read = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD got = 0, error = ERROR_SUCCESS;
    read.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL);
    const bool begun = read.hEvent && (ReadFile(handle, buffer, (DWORD)bytes, NULL, &read) ||
                                       GetLastError() == ERROR_IO_PENDING);
    if (!begun || !GetOverlappedResult(handle, &read, &got, TRUE)) error = GetLastError();
    if (read.hEvent) CloseHandle(read.hEvent);
    if (error == ERROR_SUCCESS || error == ERROR_HANDLE_EOF) return got;
    fail(error);
    return -1;
}

void file_error(char *message, size_t room) {
    const DWORD flags =
        FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    wchar_t wide[256];
    char text[3 * sizeof wide / sizeof *wide];
    int length = (int)FormatMessageW(flags, NULL, last_error, 0, wide, ARRAYSIZE(wide), NULL);
    while (length > 0 && wcschr(L". ", wide[length - 1])) length--; /* it goes inside a sentence */
    if (length > 0) {
        length = WideCharToMultiByte(CP_UTF8, 0, wide, length, text, sizeof text, NULL, NULL);
        snprintf(message, room, "%.*s", length, text);
    } else {
        snprintf(message, room, "Windows error %lu", last_error);
    }
}

void file_stop_direct(system_file *file) { ATOMIC_SET(&file->direct, 0); }

/* Windows has no call for either of these. */
void file_drop_cached(system_file *file, int64_t start, int64_t bytes) {
    (void)file, (void)start, (void)bytes;
}

bool file_may_be_cached(system_file *file, int64_t offset) {
    (void)file, (void)offset;
    return true;
}

/* A time that the filesystem does not keep is 0, as FAT's time of change is. */
static int64_t unix_ns(LARGE_INTEGER ticks) {
    return ticks.QuadPart ? (ticks.QuadPart - TICKS_BEFORE_1970) * TICK_NS : 0;
}

/* The inode is left out: what Python gives for it depends on its version and on the filesystem,
 * and a file that takes another's name gets a new time of change. */
bool file_has_stamp(system_file *file, const k3_stamp *stamp) {
    FILE_BASIC_INFO times;
    LARGE_INTEGER size;
    return GetFileInformationByHandleEx(file->buffered, FileBasicInfo, &times, sizeof times) &&
           GetFileSizeEx(file->buffered, &size) && size.QuadPart == stamp->size &&
           unix_ns(times.LastWriteTime) == stamp->modified_ns &&
           unix_ns(times.ChangeTime) == stamp->changed_ns;
}

#endif
