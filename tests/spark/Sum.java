import java.io.File;
import java.util.stream.IntStream;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;
import scala.Tuple2;

/**
 * Adds up the squares of 1 to 1,000, through a shuffle.
 *
 * <p>The first task to read the shuffle leaves a mark and waits, so that its executor can be
 * evicted at a known point. The shuffle's files are lost with it, and must be made again.
 */
public final class Sum {
  private static final File MARK = new File("/scratch/spark-is-waiting");

  private Sum() {}

  /** Prints the answer. */
  public static void main(String[] arguments) {
    try (JavaSparkContext spark = new JavaSparkContext(new SparkConf())) {
      long sum =
          spark
              .parallelize(IntStream.rangeClosed(1, 1000).boxed().toList(), 2)
              .mapToPair(number -> new Tuple2<>(number % 10, (long) number * number))
              .reduceByKey(Long::sum, 2)
              .map(Sum::waitOnce)
              .reduce(Long::sum);
      System.out.println("The sum is " + sum);
    }
  }

  private static long waitOnce(Tuple2<Integer, Long> part) throws Exception {
    if (MARK.createNewFile()) {
      Thread.sleep(Long.MAX_VALUE);
    }
    return part._2();
  }
}
