package sh.levee.tests;

import com.google.inject.servlet.GuiceFilter;
import java.io.IOException;
import java.io.OutputStream;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import javax.security.auth.kerberos.KerberosKey;
import javax.security.auth.kerberos.KerberosPrincipal;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.ha.HAServiceProtocol.RequestSource;
import org.apache.hadoop.ha.HAServiceProtocol.StateChangeRequestInfo;
import org.apache.hadoop.hdfs.server.datanode.DataNode;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.http.HttpServer2;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.resourcemanager.RMContext;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.webapp.WebApp;
import org.apache.kerby.kerberos.kerb.keytab.Keytab;
import org.apache.kerby.kerberos.kerb.keytab.KeytabEntry;
import org.apache.kerby.kerberos.kerb.type.KerberosTime;
import org.apache.kerby.kerberos.kerb.type.base.EncryptionKey;
import org.apache.kerby.kerberos.kerb.type.base.PrincipalName;

/** A pair of ResourceManagers, and HDFS for MapReduce. Their files are in the working directory. */
final class Daemons {
  private static final String PRINCIPAL = "HTTP/192.0.2.1@LEVEE.TEST";
  private static final String PASSWORD = "only-for-tests";

  private final List<ResourceManager> managers = new ArrayList<>();
  private int active;

  Daemons(boolean secure, boolean fair) throws Exception {
    DefaultMetricsSystem.setMiniClusterMode(true);
    if (secure) {
      writeSecrets();
    } else if (!fair) {
      startHdfs();
    }
    for (String id : List.of("rm1", "rm2")) {
      Configuration conf = new YarnConfiguration();
      conf.set(YarnConfiguration.RM_HA_ID, id);
      if (secure) {
        conf.addResource("secure.xml");
      }
      if (fair) {
        conf.addResource("fair.xml");
      }
      ResourceManager manager = new ResourceManager();
      manager.init(conf);
      manager.start();
      keepOwnPages(manager);
      managers.add(manager);
    }
    activate(1);
  }

  /** Makes the first or the second active, or with 0 neither. A change forgets all applications. */
  void activate(int number) throws IOException {
    StateChangeRequestInfo request = new StateChangeRequestInfo(RequestSource.REQUEST_BY_USER);
    if (active != 0 && active != number) {
      context().getRMAdminService().transitionToStandby(request);
    }
    if (number != 0 && number != active) {
      managers.get(number - 1).getRMContext().getRMAdminService().transitionToActive(request);
    }
    active = number;
  }

  RMContext context() {
    return managers.get(active - 1).getRMContext();
  }

  /** Guice would otherwise send every server's requests to the one that started last. */
  private static void keepOwnPages(ResourceManager manager) throws ReflectiveOperationException {
    WebApp pages = (WebApp) field(ResourceManager.class, "webApp").get(manager);
    HttpServer2 server = pages.httpServer();
    Object filter = server.getWebAppContext().getServletHandler().getFilter("guice").getFilter();
    Object pipeline = field(GuiceFilter.class, "pipeline").get(null);
    field(GuiceFilter.class, "injectedPipeline").set(filter, pipeline);
  }

  private static Field field(Class<?> owner, String name) throws NoSuchFieldException {
    Field field = owner.getDeclaredField(name);
    field.setAccessible(true);
    return field;
  }

  private static void startHdfs() throws IOException {
    Configuration conf = new Configuration();
    conf.set("hadoop.tmp.dir", Path.of("data").toAbsolutePath().toString());
    NameNode.format(conf);
    NameNode.createNameNode(new String[0], conf);
    DataNode.createDataNode(new String[0], conf);
  }

  /** The key of the web servers, which the guest's KDC derives from the same password. */
  private static void writeSecrets() throws IOException {
    KerberosKey key =
        new KerberosKey(new KerberosPrincipal(PRINCIPAL), PASSWORD.toCharArray(), "AES256");
    EncryptionKey secret = new EncryptionKey(key.getKeyType(), key.getEncoded(), 1);
    Keytab keytab = new Keytab();
    keytab.addEntry(new KeytabEntry(new PrincipalName(PRINCIPAL), KerberosTime.now(), 1, secret));
    try (OutputStream file = Files.newOutputStream(Path.of("http.keytab"))) {
      keytab.store(file);
    }
  }
}
