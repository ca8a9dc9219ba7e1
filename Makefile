# Short names for the Meson build. Each target first installs the Debian packages that it lacks.
#
#   make                build into build/
#   make demo           a ping-pong between two processes
#   make demo-guest     Linux's drivers in two QEMU guests, on a MODEL: connectx-3 or connectx-5
#   make install        into PREFIX (/usr/local), under DESTDIR if that is set
#   make deb            a Debian package, in build/deb/
#   make rpm            an RPM package, in build/rpm/RPMS/
#   make tarball        a relocatable tarball for glibc 2.28, in build/tarball/
#   make test           unit tests and tests of whole programs; ARGS go to pytest
#   make test-slow      long runs, packaging, other releases of rdma-core
#   make test-guest     QEMU guests: Soft-RoCE as a peer, Linux's drivers on the PCI face
#   make test-sanitize  make test under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-strict    other people's programs under --strict
#   make test-threads   threads that post, poll and destroy at once, under ThreadSanitizer
#   make test-cross     the portable layers' tests on s390x and aarch64, under qemu-user
#   make test-portable  Debian 13, old and new rdma-core, glibc 2.28 and musl; ARGS name systems
#   make test-fuzz      a short pass of each fuzz target, and the inputs that once failed
#   make fuzz           each fuzz target for FUZZ_SECONDS (600); ARGS name targets
#   make lint           -Werror, the table of layers, clang-format, clang-tidy, flake8 and mypy
#   make bench          perftest beside its peers; ARGS go to bench/harness.py
#   make bench-net      perftest under --net beside UCX and plain UDP; ARGS go to bench/net.py
#   make bench-guest    softhca beside Soft-RoCE, inside one emulated guest
#   make bench-growth   how costs grow with the number of QPs, regions and processes
#   make bench-count    the instructions that a small request takes, by callgrind
#   make bench-plot     redraw docs/performance.svg
#
# QUICK=1 chooses the part of test-slow, test-guest, test-sanitize and test-portable that CI runs.

BUILD ?= build
PREFIX ?= /usr/local
ABSOLUTE_PREFIX = $(if $(filter /%,$(firstword $(PREFIX))),,$(CURDIR)/)$(PREFIX)
FUZZ_SECONDS ?= 600
MODEL ?= connectx-3
export BUILD

VERSION = $(shell sed -n 's/^Version: *//p' packaging/softhca.spec)
PACKAGED = CHANGELOG.md docs LICENSE meson.build meson_options.txt README.md src

# Debian's own Python: another one on PATH would not see the packages.
PYTHON = /usr/bin/python3
# Most tests spend their time waiting, so several run at once.
WORKERS ?= 3
PYTEST = $(PYTHON) -m pytest -q --durations=5 -n $(WORKERS) --dist loadgroup
IF_QUICK = $(if $(filter 1,$(QUICK)),--quick)
NEED = @scripts/install-packages
# A target that runs or checks the tests fails without their libraries; another leaves those out.
TEST_LIBRARIES = auto

.PHONY: all demo demo-guest install deb test test-slow test-guest test-sanitize lint bench bench-growth \
    bench-count bench-guest bench-net bench-plot clean fuzzers test-fuzz fuzz test-threads test-cross \
    test-portable test-strict rpm tarball lint-sources
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all:
	$(NEED) build
	@scripts/configure $(BUILD) -Dtest_libraries=$(TEST_LIBRARIES) $(MESON_OPTIONS)
	ninja -C $(BUILD)

demo:
	$(NEED) build demo
	@$(MAKE) all
	@scripts/demo $(BUILD)/softhca

demo-guest:
	$(NEED) build guest
	@$(MAKE) all
	@PYTHONPATH=tests/support $(PYTHON) tests/guest/demo.py '$(MODEL)'

install:
	$(NEED) build
	@scripts/configure $(BUILD)-install --prefix "$(ABSOLUTE_PREFIX)" -Dtests=false
	meson install -C $(BUILD)-install

deb:
	$(NEED) build deb
	rm -rf $(BUILD)/deb && mkdir -p $(BUILD)/deb/source
	cp -R debian $(PACKAGED) $(BUILD)/deb/source
	cd $(BUILD)/deb/source && dpkg-buildpackage --build=binary --no-sign

# --nodeps, since on Debian rpm knows of no installed package.
rpm:
	$(NEED) build rpm
	rm -rf $(BUILD)/rpm && mkdir -p $(BUILD)/rpm/SOURCES
	tar -czf $(BUILD)/rpm/SOURCES/softhca-$(VERSION).tar.gz --transform 's,^,softhca-$(VERSION)/,' \
	    $(PACKAGED)
	rpmbuild -bb --nodeps --define "_topdir $$(realpath $(BUILD)/rpm)" packaging/softhca.spec

tarball:
	$(NEED) build tarball
	packaging/tarball $(BUILD)/tarball

test:
	$(NEED) build test
	@$(MAKE) all TEST_LIBRARIES=enabled
	meson test -C $(BUILD) --print-errorlogs
	$(PYTEST) -m 'not slow' --ignore tests/guest $(ARGS)

test-slow:
	$(NEED) build test deb slow guest
	@$(MAKE) all TEST_LIBRARIES=enabled
	$(PYTEST) -m slow --ignore tests/guest $(IF_QUICK) $(ARGS)

test-strict:
	$(NEED) build test
	@$(MAKE) all TEST_LIBRARIES=enabled
	SOFTHCA_STRICT=1 $(PYTEST) -m 'not slow' -k 'not (pyverbs or ring or seccomp or all_sizes or mlx5)' \
	    tests/ecosystem $(ARGS)

test-guest:
	$(NEED) build test guest
	@$(MAKE) all TEST_LIBRARIES=enabled
	$(PYTEST) -n 2 --dist loadfile tests/guest $(IF_QUICK) $(ARGS)

test-sanitize:
	@UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 $(MAKE) test BUILD=build-sanitize \
	    PYTEST='$(PYTEST) $(IF_QUICK)' \
	    MESON_OPTIONS='-Db_sanitize=address,undefined -Doptimization=1 -Db_lto=false -Db_ndebug=false'

test-threads:
	$(NEED) build
	@scripts/configure build-threads -Db_sanitize=thread -Doptimization=1 -Db_lto=false \
	    -Db_ndebug=false
	ninja -C build-threads libsofthca.so tests/threads/races tests/threads/shard_cases
	@tests/threads/run build-threads

test-cross:
	$(NEED) build cross
	@tests/cross/run build-cross

test-portable:
	$(NEED) build demo portable
	@tests/portable/run build-portable $(or $(ARGS),$(IF_QUICK))

fuzzers:
	$(NEED) build fuzz
	@CC=clang scripts/configure build-fuzz -Dfuzz=true \
	    -Db_sanitize=address,undefined -Db_lundef=false -Doptimization=1 -Db_lto=false \
	    -Db_ndebug=false
	ninja -C build-fuzz fuzzers

test-fuzz: fuzzers
	@tests/fuzz/run build-fuzz $(ARGS)

fuzz: fuzzers
	@tests/fuzz/run build-fuzz --seconds $(FUZZ_SECONDS) $(ARGS)

lint: lint-sources
	@$(MAKE) all BUILD=build-werror MESON_OPTIONS=-Dwerror=true TEST_LIBRARIES=enabled

# Nothing is compiled in this directory, so it can run beside any other target.
lint-sources:
	$(NEED) build lint
	@scripts/configure build-lint -Dtest_libraries=enabled
	@scripts/lint build-lint

bench:
	$(NEED) build bench
	@$(MAKE) all
	$(PYTHON) bench/harness.py --build $(BUILD) $(ARGS)

bench-net:
	$(NEED) build bench
	@$(MAKE) all
	$(PYTHON) bench/net.py --build $(BUILD) $(ARGS)

bench-guest:
	$(NEED) build bench guest
	@$(MAKE) all
	RXE_VM_CPUS=2 RXE_VM_MTU=4200 RXE_VM_TIMEOUT=1800 tests/guest/rxe-vm -- \
	    $(PYTHON) -B bench/harness.py --build $(BUILD) 'rxe-*' $(ARGS)

bench-growth: all
	$(BUILD)/softhca run $(BUILD)/bench/growth

bench-count: all
	$(NEED) callgrind
	@bench/instructions $(BUILD) $(ARGS)

# Not a pipe: Python's start would take a CPU from the first measurements.
bench-plot: all
	$(NEED) plot
	$(BUILD)/softhca bench --json >$(BUILD)/sizes.json
	$(PYTHON) bench/plot.py docs/performance.svg <$(BUILD)/sizes.json

clean:
	rm -rf $(BUILD) $(BUILD)-install build-cross build-fuzz build-lint build-portable \
	    build-sanitize build-threads build-werror
