import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.functions.util.ListCollector;
import org.apache.flink.formats.common.TimestampFormat;
import org.apache.flink.formats.json.debezium.DebeziumJsonDeserializationSchema;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.apache.flink.table.types.utils.TypeConversions;

/**
 * Usage: java Flink.java ROW_TYPE
 *
 * Gives each line of the input to the deserializer of Flink's format debezium-json, with
 * timestamp-format.standard set to ISO-8601. For each it prints the rows that came out, or the
 * cause of the failure.
 */
public class Flink {
    public static void main(String[] args) throws Exception {
        var type = LogicalTypeParser.parse(args[0], Flink.class.getClassLoader());
        var format = new DebeziumJsonDeserializationSchema(
            TypeConversions.fromLogicalToDataType(type),
            List.of(),
            InternalTypeInfo.of(type),
            false, // schema-include
            false, // ignore-parse-errors
            TimestampFormat.ISO_8601);
        format.open(null);
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var rows = new ArrayList<RowData>();
            try {
                format.deserialize(line.getBytes(StandardCharsets.UTF_8), new ListCollector<>(rows));
                System.out.println(rows);
            } catch (IOException error) {
                System.out.println("failed: " + error.getCause().getMessage().split("\n")[0]);
            }
        }
    }
}
