# Each target installs what it needs on Debian or Ubuntu, as root or through sudo.
RELEASE := target/release
export RUSTNET_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rustnet
export CARGO_TARGET_DIR := $(CURDIR)/target
PYTHON_TOOLS := $(RUSTNET_CACHE)/lint/bin
PREFIX ?= /usr/local
# Not every shell expands the ~ of PREFIX=~/.local.
INSTALLED = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))
ARCH := $(shell uname -m)
LIBNCCL = $(or $(RUSTNET_LIBNCCL),"$(RUSTNET_CACHE)"/nccl/lib/*/*/nvidia/nccl/lib/libnccl.so.2)
SOURCES = git ls-files --cached --others --exclude-standard
IN_GUEST := --config "target.'cfg(unix)'.runner = ['$(CURDIR)/ci/guest']"

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.PHONY: all install uninstall dist demo demo-rdma test test-host test-loom test-guest test-dist test-aarch64 \
	test-nics stalls fault-matrix lint gpu-binaries collectives-driver clean

all:
	@ci/install build
	cargo build --locked --release
	packaging/build-aliases $(RELEASE) $(CC)

# Under sudo it takes what `make` has built: root seldom has Rust, and should not own target/.
install: $(if $(and $(SUDO_USER),$(wildcard $(RELEASE)/lazy_loader.so)),,all)
	packaging/install-files $(RELEASE) "$(INSTALLED)"
	@echo "For every program to find the plugin by name, run as root: $(PREFIX)/bin/rustnet install"

uninstall:
	rm -f "$(INSTALLED)"/{bin/rustnet,lib/{librustnet,libnccl-net-rustnet,libnccl-net-librustnet.so}.so}
	[ ! -d "$(INSTALLED)/lib/rustnet" ] || find "$(INSTALLED)/lib/rustnet" \( -type l -o -empty \) -delete

dist:
	packaging/dist $(ARCH)

# The plugin takes an RDMA NIC if there is one, and TCP otherwise.
demo: all
	NCCL_SOCKET_IFNAME==lo $(RELEASE)/rustnet bench
	@if python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; \
	then ci/gpu tcp/smoke; \
	else echo "There is no GPU with PyTorch here, so no real all-reduce was run."; fi

demo-rdma: all
	@ci/install guest
	@echo "Soft-RoCE in an emulated guest: the bytes are real, and the speeds say nothing of hardware."
	ci/guest $(RELEASE)/rustnet bench --send-device rxe_a0 --receive-device rxe_b0 --sizes 8,4K,1M

test: test-host test-loom test-guest

test-host:
	@ci/install build promtool
	PATH="$$PATH:$(RUSTNET_CACHE)/bin" cargo test --locked --workspace

# --cfg loom changes every crate's fingerprint, so a shared target directory would be rebuilt twice.
test-loom:
	@ci/install build
	RUSTFLAGS="--cfg loom" CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 \
		cargo test --locked --no-default-features --target-dir target/loom --test loom

# Runs the `verbs::` cases of a suite. The grep fails a run in which that matched nothing.
in_guest = cargo test --locked --workspace --test $(1) $(IN_GUEST) -- verbs:: $(2) | tee target/guest.log \
	&& grep -q 'ok\. [1-9][0-9]* passed' target/guest.log

test-guest:
	@ci/install build guest
	@mkdir -p target
	RUSTNET_TEST_VERBS=rxe_a0,rxe_b0 $(call in_guest,conformance)
	$(call in_guest,fabric)
	$(call in_guest,failover,--test-threads 1)

# NCCLS names a directory with other libnccl.so.2 files to try.
test-dist: dist
	@ci/install pip $(if $(NCCLS),,nccl)
	$(if $(filter 0,$(shell id -u)),,sudo) ci/installs/run "$(or $(NCCLS),$(RUSTNET_CACHE)/nccl/lib)"

# The NVLS guard has the only assembly. The cases that are left out compile C for the host.
test-aarch64:
	packaging/dist aarch64
	ci/aarch64 conformance --skip a_second_communicator_on --skip wrapped::
	ci/aarch64 nvls --skip nccl_2_
	ci/aarch64 codec

# For a machine with real NICs: make test-nics DEVICES=mlx5_0,mlx5_1
test-nics:
	@ci/install build $(if $(RUSTNET_LIBNCCL),,nccl)
	@ci/nics "$(DEVICES)" $(LIBNCCL) $(BENCH)

# With RUSTNET_LIBNCCL=/path/to/libnccl.so.2, NCCL's own IB transport is measured too.
stalls:
	@ci/install build guest
	cargo bench --locked --bench stalls -- --quiet --test-threads 1
	GUEST_TIMEOUT=1800 cargo bench --locked --bench stalls $(IN_GUEST) -- --quiet --test-threads 1

# ROWS=outage runs only the rows whose names contain that text. Most rows wait, so ten run at once.
fault-matrix:
	@ci/install build $(if $(RUSTNET_LIBNCCL),,nccl)
	RUSTNET_FAULT_MATRIX=1 RUSTNET_LIBNCCL="$$(realpath $(LIBNCCL))" \
		cargo bench --locked --bench stalls -- --quiet --test-threads 10 $(ROWS)

lint:
	@ci/install build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo build --locked --no-default-features --lib
	$(SOURCES) -z | xargs -0 awk 'FNR == 1 && /^#!.*[ \/](ba)?sh$$/ { print FILENAME }' | xargs shellcheck -x
	$(PYTHON_TOOLS)/ruff check
	$(PYTHON_TOOLS)/ruff format --check
	$(SOURCES) -z '*.py' ':!tests/' | xargs -0 $(PYTHON_TOOLS)/mypy

# What ci/gpu needs from target/release.
gpu-binaries: all
	cargo build --locked --release -p mock-verbs

# What benches/collectives/compare.py runs. Cargo's name for a benchmark's executable has a hash.
collectives-driver: all
	executable=$$(cargo bench --locked --bench collectives --no-run --message-format json-render-diagnostics \
		| grep -oP '"executable":"\K[^"]*/collectives-[^"/]*') && cp "$$executable" $(RELEASE)/$@

clean:
	cargo clean
