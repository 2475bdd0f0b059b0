import pytest

from gpool.postgres._cluster.intent import Intent, intent_of

PLAIN_COMMIT = Intent.ENDS | Intent.COMMITS | Intent.ONLY_ENDS
CASES = {
    Intent.NOTHING: [
        "SELECT 1",
        "SELECT CASE WHEN a THEN 1 END AS commit, notify FROM t -- ; COMMIT",
        "SELECT 'pg_notify(); COMMIT', $$; SET a = 1$$ /* ; NOTIFY c */",
        "SELECT set_config('app.tenant', lower($1), TRUE)",
        "SET LOCAL work_mem = '1MB'",
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "ROLLBACK TO SAVEPOINT a",
        "DECLARE c CURSOR FOR SELECT 1",
        "PREPARE transaction AS SELECT 1",
    ],
    Intent.WRITES: [
        "notify c",
        "SELECT 1; /* then */ LISTEN c",
        "SELECT pg_catalog.\"pg_notify\" ('c', '')",
        "BEGIN READ WRITE",
        "SET TRANSACTION READ WRITE",
        "PREPARE TRANSACTION 'a'",
    ],
    Intent.CHANGES_SESSION: [
        "SET app.tenant = 1",
        "RESET ROLE",
        "SELECT set_config('a.b', (true)::text, false)",
        "SELECT set_config($1, $2, $3)",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
    ],
    Intent.BEGINS: ["BEGIN", "START TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1"],
    PLAIN_COMMIT: ["COMMIT", "end work ; -- done"],
    Intent.ENDS | Intent.ONLY_ENDS: ["ROLLBACK", "ABORT TRANSACTION"],
    Intent.ENDS | Intent.COMMITS: ["COMMIT AND CHAIN", "COMMIT; SELECT 1", "SELECT 1; END"],
}


@pytest.mark.parametrize(
    ("sql", "intent"), [(sql, intent) for intent, texts in CASES.items() for sql in texts]
)
def test_intent(sql, intent):
    assert intent_of(sql) == intent
