/* What gcc 8, glibc 2.28 or musl lacks, under the usual names. */
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __GLIBC__
#define HAS_GLIBC(minor) __GLIBC_PREREQ(2, minor)
#else
#define HAS_GLIBC(minor) 0
#endif

/* The running kernel may well know these, whatever the headers' age. */
#ifndef CLOSE_RANGE_UNSHARE
#define CLOSE_RANGE_UNSHARE (1U << 1)
#endif
#ifndef IPV6_MULTICAST_ALL
#define IPV6_MULTICAST_ALL 29
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ  22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef RWF_NOWAIT
#define RWF_NOWAIT 8
#endif
#ifndef UDP_SEGMENT
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

#ifndef W_EXITCODE
#define W_EXITCODE(status, signal) ((status) << 8 | (signal))
#endif

/* Calls since Linux 5.1 have one number on all processors but Alpha and MIPS. */
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_epoll_pwait2
#define SYS_epoll_pwait2 441
#endif

#if defined(__GLIBC__) && !HAS_GLIBC(30)
#define gettid() ((pid_t)syscall(SYS_gettid))
#endif

#ifndef __GLIBC__
#define dlvsym(handle, name, version) dlsym(handle, name) /* musl ignores versions */
#endif

/* An older libc lacks these. The preloaded library defines them all the same. */
#if !HAS_GLIBC(34)
__attribute__((weak)) int close_range(unsigned first, unsigned last, int flags);
__attribute__((weak)) void closefrom(int first);
#endif
#ifndef STATX_INO
#include <linux/stat.h>
int statx(int at, const char *path, int flags, unsigned mask, struct statx *out);
#endif

/* pthread_self() tells threads apart just as well, but costs a call. */
#if !defined(__clang__) && __GNUC__ < 11
#define __builtin_thread_pointer() ((void *)pthread_self())
#endif

/* False where libc does not tell. */
#if HAS_GLIBC(32)
#include <sys/single_threaded.h>
#define is_known_single_threaded() __libc_single_threaded
#else
#define is_known_single_threaded() 0
#endif
