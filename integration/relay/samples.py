"""Values of many types: each as SQL gives it, and as a record must hold it.

`make debezium` puts the same ones through a real Debezium.
"""

TYPES = """
CREATE EXTENSION hstore;
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('sad', 'so so');
CREATE TYPE pair AS (a int, b text);
CREATE DOMAIN age AS int;
"""

# A type, a literal, and the value in the record's JSON.
AS_IN_DEBEZIUM = [
    ("bool", "true", True),
    ("bool", "false", False),
    ("int2", "-32768", -32768),
    ("int4", "7", 7),
    ("int8", "9223372036854775807", 9223372036854775807),
    ("oid", "4294967295", 4294967295),
    ("float4", "1.1", 1.1),
    ("float8", "2", 2.0),
    ("float8", "0.1234567890123456", 0.1234567890123456),
    ("float8", "1e100", 1e100),
    ("float8", "NaN", "NaN"),
    ("float8", "-Infinity", "-Infinity"),
    ("numeric(10,2)", "12.50", "12.50"),
    (
        "numeric",
        "123456789012345678901234567890.000000000001",
        "123456789012345678901234567890.000000000001",
    ),
    ("numeric", "NaN", "NAN"),
    ("numeric", "Infinity", "POSITIVE_INFINITY"),
    ("numeric", "-Infinity", "NEGATIVE_INFINITY"),
    ("money", "-1234.50", "-1234.50"),
    ("text", 'a "b" \\ é 😀 \t\n\x1f\x7f', 'a "b" \\ é 😀 \t\n\x1f\x7f'),
    ("text", "", ""),
    ("varchar(5)", "abc", "abc"),
    ("char(5)", "abc", "abc  "),
    ('"char"', "x", "x"),
    ("name", "abc", "abc"),
    ("citext", "Abc", "Abc"),
    ("bytea", "\\x00ff10", "AP8Q"),
    ("bit(1)", "1", True),
    ("bit(10)", "1000000011", "AwI="),
    ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("json", '{"a":  1.10000000000000000001}', '{"a":  1.10000000000000000001}'),
    ("jsonb", '{"a": [1, null]}', '{"a": [1, null]}'),
    ("jsonb", "null", "null"),
    ("xml", "<a>b</a>", "<a>b</a>"),
    ("date", "2024-02-03", "2024-02-03Z"),
    ("date", "0044-03-15 BC", "-0043-03-15Z"),
    ("date", "12345-01-02", "+12345-01-02Z"),
    ("time", "04:05:06", "04:05:06Z"),
    ("time", "04:05:06.12", "04:05:06.12Z"),
    ("timestamp", "2024-02-03 04:05:06", "2024-02-03T04:05:06Z"),
    ("timestamp(3)", "2024-02-03 04:05:06.12", "2024-02-03T04:05:06.12Z"),
    ("timestamp", "2024-02-03 04:05:06.123456", "2024-02-03T04:05:06.123456Z"),
    ("timestamp", "0044-03-15 12:00:00 BC", "-0043-03-15T12:00:00Z"),
    ("timestamptz", "2024-02-03 04:05:06+02", "2024-02-03T02:05:06.000000Z"),
    ("timestamptz(3)", "2024-02-03 04:05:06.12+00", "2024-02-03T04:05:06.120Z"),
    ("timestamptz(0)", "2024-02-03 04:05:06+00", "2024-02-03T04:05:06Z"),
    ("timestamptz", "2024-02-03 04:05:06.1234+00", "2024-02-03T04:05:06.123400Z"),
    ("timestamptz", "0044-03-15 12:00:00+00 BC", "-0043-03-15T12:00:00.000000Z"),
    ("timestamptz", "infinity", "infinity"),
    ("interval", "1 year 2 mons 3 days 04:05:06.78", "P1Y2M3DT4H5M6.78S"),
    ("interval", "-1 mon +2 days -100:00:00.000001", "P0Y-1M2DT-100H0M-0.000001S"),
    ("interval", "0", "P0Y0M0DT0H0M0S"),
    ("inet", "10.0.0.1/8", "10.0.0.1/8"),
    ("cidr", "10.0.0.0/8", "10.0.0.0/8"),
    ("macaddr", "08:00:2b:01:02:03", "08:00:2b:01:02:03"),
    ("int4range", "[1,5)", "[1,5)"),
    ("tstzrange", '["2024-02-03 04:05:06+00",)', '["2024-02-03 04:05:06+00",)'),
    ("point", "(1.5,2)", {"x": 1.5, "y": 2.0, "wkb": "AQEAAAAAAAAAAAD4PwAAAAAAAABA", "srid": None}),
    ("tsvector", "'a' 'b'", "'a' 'b'"),
    ("hstore", '"a"=>"1", "b"=>NULL', '{"a":"1","b":null}'),
    ("mood", "so so", "so so"),
    ("age", "42", 42),
    ("int4[]", "{1,NULL,3}", [1, None, 3]),
    ("int4[]", "{}", []),
    ("bool[]", "{t,f}", [True, False]),
    ("float8[]", "{1.5,NaN}", [1.5, "NaN"]),
    ("numeric[]", "{1.10}", ["1.10"]),
    ("text[]", '{"a,b","NULL",NULL,"\\"\\\\",""}', ["a,b", "NULL", None, '"\\', ""]),
    ("bytea[]", '{"\\\\x00ff"}', ["AP8="]),
    ("date[]", "{2024-02-03}", ["2024-02-03Z"]),
    ("timestamp[]", '{"2024-02-03 04:05:06"}', ["2024-02-03T04:05:06Z"]),
    ("timestamptz[]", '{"2024-02-03 04:05:06+00"}', ["2024-02-03T04:05:06.000000Z"]),
    ("uuid[]", "{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ("jsonb[]", '{"{\\"a\\": 1}"}', ['{"a": 1}']),
    ("mood[]", '{sad,"so so"}', ["sad", "so so"]),
    ("timetz", "04:05:06+00", "04:05:06Z"),
    ("date", "0001-12-31 BC", "0000-12-31Z"),
    ("interval", "-00:00:05", "P0Y0M0DT0H0M-5S"),
    ("hstore", "", "{}"),
    ("hstore", '"a\\"b"=>""', '{"a\\"b":""}'),
    ("text[]", '{"{x}",a}', ["{x}", "a"]),
]
# Debezium's form of these loses something, or cannot be read.
OUR_OWN = [
    ("varbit", "0011", "0011"),
    ("date", "infinity", "infinity"),
    ("time", "24:00:00", "24:00:00Z"),
    ("timetz", "04:05:06.5+02", "04:05:06.5+02:00"),
    ("timestamp", "-infinity", "-infinity"),
    ("box", "(3,4),(1,2)", "(3,4),(1,2)"),
    ("pair", '(1,"a b")', '(1,"a b")'),
    ("int4[]", "{{1,2},{3,4}}", [[1, 2], [3, 4]]),
    ("int4[]", "[0:1]={1,2}", "[0:1]={1,2}"),
    ("box[]", "{(3,4),(1,2);(7,8),(5,6)}", ["(3,4),(1,2)", "(7,8),(5,6)"]),
    ("age[]", "{1,2}", ["1", "2"]),
    ("timetz", "04:05:06-00:30", "04:05:06-00:30"),
]
SAMPLES = AS_IN_DEBEZIUM + OUR_OWN

TABLE = "CREATE TABLE samples (id int PRIMARY KEY, {})".format(
    ", ".join(f"c{number} {type}" for number, (type, _, _) in enumerate(SAMPLES))
)
INSERT = f"INSERT INTO samples VALUES (%s{', %s' * len(SAMPLES)})"
LITERALS = [literal for _, literal, _ in SAMPLES]

# Values that are stored out of line, each with what stands for it when an update leaves it alone.
UNAVAILABLE = "__debezium_unavailable_value"
LARGE = [
    ("text", "repeat('x', 9000)", UNAVAILABLE),
    ("jsonb", "to_jsonb(repeat('x', 9000))", UNAVAILABLE),
    ("numeric", "repeat('1', 9000)::numeric", UNAVAILABLE),
    ("bytea", "repeat('x', 9000)::bytea", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="),
    ("hstore", "hstore('a', repeat('x', 9000))", f'{{"{UNAVAILABLE}":"{UNAVAILABLE}"}}'),
    ("text[]", "ARRAY[repeat('x', 9000)]", [UNAVAILABLE]),
    ("int4[]", "array_fill(1, '{3000}')", list(UNAVAILABLE.encode())),
    ("int8[]", "array_fill(1, '{3000}')", list(UNAVAILABLE.encode())),
    ("uuid[]", "array_fill(md5('')::uuid, '{900}')", ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
    ("numeric[]", "array_fill(1.0, '{3000}')", [UNAVAILABLE]),
]
LARGE_TABLE = "CREATE TABLE large (id int PRIMARY KEY, small int);" + "".join(
    f"ALTER TABLE large ADD c{number} {type}, ALTER c{number} SET STORAGE EXTERNAL;"
    for number, (type, _, _) in enumerate(LARGE)
)
LARGE_INSERT = f"INSERT INTO large SELECT 1, 1, {', '.join(value for _, value, _ in LARGE)}"
