# Each target installs what it needs, with sudo where it must. ARGS goes to the test executable.
LAB := $(CURDIR)/target/lab
export HULL_TEST_IMAGES ?= $(LAB)/registry
GUEST ?= $(LAB)/guest
KUBE ?= $(LAB)/kube
KUBERNETES := etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl

export PATH := $(KUBE)/bin:$(PATH):/usr/sbin:/sbin
# sudo replaces PATH even when told to keep the environment.
AS_ROOT := $(if $(filter 0,$(shell id -u)),env,sudo -E env PATH=$(PATH))
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(shell rustc --print host-tuple)
# Cargo builds as the user, and hands what it built to this command.
runner = --config 'target."cfg(unix)".runner="$(AS_ROOT) $(1)"'
SHELL_SCRIPTS = $(shell grep -ls '^\#!/usr/bin/env bash' lab/* .ci/* tests/machine/* packaging/*) packaging/postinst packaging/prerm

.PHONY: run test test-kubelet test-kubelet-guest test-guest test-package test-power-cut fuzz bench deb lint vendor packages-run packages-test

run:
	lab/install build node
	cargo build --locked
	$(AS_ROOT) lab/testnode $(BUILT)/debug/hull run examples/hello.yaml

test: $(HULL_TEST_IMAGES)/debian.txt
	cargo test --locked $(call runner) --lib --test properties --test integration -- $(ARGS)

test-kubelet: $(HULL_TEST_IMAGES)/built $(KUBE)/bin/kubelet | packages-test
	cargo test --locked $(call runner) --test kubelet -- $(ARGS)

# Too slow under emulation for CI.
test-kubelet-guest: export GUESTS = 1
test-kubelet-guest: export GUEST_PROGRAMS = $(KUBERNETES)
test-kubelet-guest: $(HULL_TEST_IMAGES)/built $(KUBE)/bin/kubelet $(GUEST)/root.img
	cargo test --locked $(call runner,lab/in-guest $(GUEST)) --test kubelet -- --skip comparison:: $(ARGS)

test-guest: $(HULL_TEST_IMAGES)/debian.txt $(GUEST)/root.img
	cargo test --locked $(call runner,lab/in-guest $(GUEST)) --test integration -- --skip heavy:: $(ARGS)

# A machine's whole life under the package. These are too slow for CI as well.
test-package: export GUEST_PROGRAMS = $(KUBERNETES)
test-package: $(KUBE)/bin/kubelet
test-package test-power-cut: test-%: deb $(HULL_TEST_IMAGES)/debian.txt $(GUEST)/root.img
	$(AS_ROOT) lab/with-package $(GUEST) target/deb/hull_*.deb tests/machine/$*

# ARGS: seconds for each target, then the targets.
fuzz:
	lab/install build fuzz
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/lab/fuzz cargo run --locked $(call runner,lab/fuzz) --features fuzz --example fuzz \
	  -- target/fuzz $(or $(ARGS),600)

bench: $(HULL_TEST_IMAGES)/bench-built
	cargo build --locked --release
	cargo bench --locked $(call runner,lab/bench $(BUILT)/release/hull $(HULL_TEST_IMAGES)) -- $(ARGS)

deb:
	lab/install build
	cargo build --locked --release
	packaging/deb $(BUILT)/release/hull target/deb

lint: $(LAB)/python/bin/mypy
	lab/install build fuzz lint
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	cargo check --locked
	shellcheck $(SHELL_SCRIPTS)
	$(LAB)/python/bin/ruff check --no-cache lab/registry
	$(LAB)/python/bin/ruff format --no-cache --check lab/registry
	$(LAB)/python/bin/mypy --cache-dir $(LAB)/mypy --strict lab/registry

vendor:
	cargo vendor --locked vendor/crates

packages-run:
	lab/install build node run

packages-test: packages-run
	lab/install test

$(HULL_TEST_IMAGES)/built: lab/registry | packages-run
	mkdir -p $(@D)
	$(AS_ROOT) lab/registry build $(@D)
	touch $@

$(HULL_TEST_IMAGES)/bench-built: $(HULL_TEST_IMAGES)/built | packages-test
	$(AS_ROOT) lab/registry bench $(@D)
	touch $@

$(HULL_TEST_IMAGES)/debian.txt: lab/debian | $(HULL_TEST_IMAGES)/built packages-test
	$(AS_ROOT) lab/debian $(@D)

$(GUEST)/root.img: lab/guest
	lab/install guest
	mkdir -p $(@D)
	$(AS_ROOT) lab/guest build $(@D)

$(KUBE)/bin/kubelet:
	@command -v micromamba >/dev/null || { echo 'Kubernetes comes from conda-forge: install micromamba first.' >&2; exit 1; }
	micromamba create -q -y -p $(KUBE) -c conda-forge kubernetes-node=1.34 kubernetes-server=1.34 kubernetes-client=1.34 etcd

$(LAB)/python/bin/mypy:
	lab/install lint
	python3 -m venv $(LAB)/python
	$(LAB)/python/bin/pip install -q mypy==2.5.0 ruff==0.17.8
