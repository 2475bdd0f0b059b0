# Every target sets up what it needs. docs/contributing.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
WITH_SERVER = scripts/with-postgres $(BIN)/python

SEED ?= random
SECONDS ?= 60
ROWS ?= 10000000
ARGS ?=
BROKER ?= nats

NATS_VERSION = v2.15.3
CURRENT_NATS = $(CURDIR)/.nats/$(NATS_VERSION)/nats-server

.PHONY: demo test test-all test-mysql lint checks docs bench bench-replicas faults fuzz scale dialect
.PHONY: bench-ddl bench-mirror bench-relay debezium relay-faults test-kafka test-nats current-nats

demo: $(VENV)/.installed
	@$(WITH_SERVER) docs/examples/tour.py

# The tests spend much of their time waiting for servers, so four at once suit even two cores.
test: MARKS = not slow
test test-all: $(VENV)/.group-test
	@scripts/install pgbouncer
	@scripts/install mariadb
	@scripts/install nats-server
	$(WITH_SERVER) -m pytest -q -n 4 -m '$(MARKS)' $(ARGS)

test-mysql: $(VENV)/.group-test
	server=$${GPOOL_MYSQLD:-$$(scripts/conda-install mysql/8.4 mysql-server=8.4)/mysqld} && \
		GPOOL_MYSQLD=$$server $(WITH_SERVER) -m pytest -q integration/vendors -k mysql $(ARGS)

test-kafka: $(VENV)/.group-test
	@scripts/install maven
	GPOOL_TEST_KAFKA=own $(WITH_SERVER) -m pytest -q integration/relay -k 'kafka or java' \
		--deselect integration/relay/test_kafka.py $(ARGS)

test-nats: $(VENV)/.group-test current-nats
	@scripts/install nats-server
	GPOOL_NATS_SERVER=$(CURRENT_NATS) $(WITH_SERVER) -m pytest -q integration/relay \
		-k 'jetstream or atomic' $(ARGS)

current-nats:
	@scripts/go-install github.com/nats-io/nats-server/v2@$(NATS_VERSION) "$(CURRENT_NATS)"

lint: $(VENV)/.group-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/flake8-async $$(find src -name '*.py')
	$(BIN)/lint-imports

checks: $(VENV)/.group-dev
	@scripts/install mariadb
	@scripts/install nats-server
	$(WITH_SERVER) -m pytest -q -n 2 integration/packaging $(ARGS)

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build --strict --quiet

# Ratios depend on how Python was built, and a distribution's optimised build is what users have.
BENCH_PYTHON ?= /usr/bin/python3
BENCH_VENV ?= .venv-bench
.PHONY: bench-here load-faults

bench:
	@$(MAKE) --no-print-directory bench-here PYTHON=$(BENCH_PYTHON) VENV=$(BENCH_VENV)

bench-here: $(VENV)/.group-bench $(VENV)/.group-bench-no-deps
	@scripts/install pgbouncer
	@scripts/install mariadb
	$(WITH_SERVER) -m benchmarks $(ARGS)

bench-ddl: $(VENV)/.installed
	$(WITH_SERVER) -m benchmarks.ddl $(ARGS)

bench-replicas: $(VENV)/.installed
	$(WITH_SERVER) -m benchmarks.replicas $(ARGS)

faults: $(VENV)/.group-test
	@$(WITH_SERVER) -m integration.faults $(SEED) $(SECONDS)

load-faults: $(VENV)/.group-test
	@$(WITH_SERVER) -m integration.faults.loads $(SEED) $(SECONDS) $(ARGS)

# BROKER is nats, old-nats or kafka.
relay-faults: $(VENV)/.group-test $(if $(filter nats,$(BROKER)),current-nats)
	@scripts/install $(if $(filter kafka,$(BROKER)),maven,nats-server)
	@$(if $(filter nats,$(BROKER)),GPOOL_NATS_SERVER=$(CURRENT_NATS)) \
		$(WITH_SERVER) -m integration.relay.faults $(SEED) $(SECONDS) $(BROKER:old-%=%)

bench-mirror: $(VENV)/.group-test
	$(WITH_SERVER) -m benchmarks.mirror $(ARGS)

bench-relay: $(VENV)/.group-test current-nats
	@scripts/install maven
	GPOOL_NATS_SERVER=$${GPOOL_NATS_SERVER:-$(CURRENT_NATS)} $(WITH_SERVER) -m benchmarks.relay $(ARGS)

debezium: $(VENV)/.group-test
	@scripts/install maven
	$(WITH_SERVER) -m integration.relay.debezium $(ARGS)

fuzz: $(VENV)/.group-test $(VENV)/.group-fuzz
	for target in decoder position table; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(SECONDS) || exit; \
	done

scale: $(VENV)/.group-test
	GPOOL_TEST_ROWS=$(ROWS) $(WITH_SERVER) -m pytest -q -s integration/*/test_scale.py $(ARGS)

dialect: $(VENV)/.group-test
	$(WITH_SERVER) -m integration.orm.suite $(ARGS)

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"gpool needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(BIN)/pip install --quiet $(if $(findstring no-deps,$*),--no-deps) --group $*
	@touch $@
