package sh.levee.tests;

import java.io.IOException;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;

/** A MapReduce job of one task, whose first attempt takes all the memory that it can. */
public final class Greedy extends Mapper<LongWritable, Text, LongWritable, Text> {
  private static final String RUNAWAY = "{\"Grow\":[4294967296,\"Small\"]}";

  /** Returns the application's id. One failed attempt fails the job. */
  static String submit(Configuration conf) throws Exception {
    Path input = new Path("/input");
    try (OutputStream file = FileSystem.get(conf).create(input)) {
      file.write("one line\n".getBytes(StandardCharsets.UTF_8));
    }
    Job job = Job.getInstance(conf);
    job.setMapperClass(Greedy.class);
    job.setNumReduceTasks(0);
    job.setMaxMapAttempts(1);
    FileInputFormat.addInputPath(job, input);
    FileOutputFormat.setOutputPath(job, new Path("/output-" + System.nanoTime()));
    job.submit();
    return job.getJobID().toString().replace("job_", "application_");
  }

  @Override
  protected void setup(Context context) throws IOException, InterruptedException {
    if (context.getTaskAttemptID().getId() == 0) {
      new ProcessBuilder("/opt/levee/load", "container", RUNAWAY).start().waitFor();
      throw new IOException("the runaway ended, and its container did not");
    }
  }
}
