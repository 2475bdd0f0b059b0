import io.debezium.transforms.ExtractNewRecordState;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.kafka.connect.data.ConnectSchema;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.sink.SinkRecord;

/**
 * Does to each record what a JDBC sink's worker does before the sink sees it.
 *
 * Each line of the input is a topic, a key and a value, with tabs between them. Each line of the
 * output is the key and the value as Connect has understood them, and then the value that
 * ExtractNewRecordState makes of them, or "dropped". Decimals are written as numbers.
 */
public class Connect {
    static JsonConverter converter(Map<String, String> settings) {
        var converter = new JsonConverter();
        converter.configure(settings, false);
        return converter;
    }

    static final JsonConverter READER = converter(Map.of());
    static final JsonConverter WRITER = converter(Map.of("decimal.format", "NUMERIC"));

    static SchemaAndValue read(String topic, String json) {
        var data = READER.toConnectData(
            topic, json.isEmpty() ? null : json.getBytes(StandardCharsets.UTF_8));
        if (data.schema() != null) {
            ConnectSchema.validateValue(data.schema(), data.value());
        }
        return data;
    }

    static String write(Schema schema, Object value) {
        var json = WRITER.fromConnectData("", schema, value);
        return json == null ? "null" : new String(json, StandardCharsets.UTF_8);
    }

    public static void main(String[] args) throws Exception {
        var extract = new ExtractNewRecordState<SinkRecord>();
        extract.configure(Map.of());
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var parts = line.split("\t", -1);
            var key = read(parts[0], parts[1]);
            var value = read(parts[0], parts[2]);
            var flat = extract.apply(new SinkRecord(
                parts[0], 0, key.schema(), key.value(), value.schema(), value.value(), 0));
            System.out.println(String.join("\t",
                write(key.schema(), key.value()),
                write(value.schema(), value.value()),
                flat == null ? "\"dropped\"" : write(flat.valueSchema(), flat.value())));
        }
    }
}
